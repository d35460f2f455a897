import sys

from rankguard._cli import main

if __name__ == "__main__":
    sys.exit(main())
