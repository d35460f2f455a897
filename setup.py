"""Ships the start-up files, which setup.cfg cannot place at the top of site-packages."""

from setuptools import setup
from setuptools.command.build_py import build_py

# From 3.15 Python reads the second in place of the first (PEP 829). Before that it reads .pth files
# in name order, and this one must follow "__editable__...".
STARTUP_FILES = "rankguard.pth", "rankguard.start"


class BuildWithStartupFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable install takes nothing from build_lib.
        install_lib = self.get_finalized_command("install").install_lib
        folder = install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        for name in STARTUP_FILES:
            self.copy_file(name, folder)


setup(cmdclass={"build_py": BuildWithStartupFiles})
