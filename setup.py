"""Ships rankguard.pth, which setup.cfg cannot place at the top of site-packages."""

from setuptools import setup
from setuptools.command.build_py import build_py

# Python reads .pth files in name order, and this one must follow "__editable__...".
STARTUP_FILE = "rankguard.pth"


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable install takes nothing from build_lib.
        install_lib = self.get_finalized_command("install").install_lib
        folder = install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file(STARTUP_FILE, folder)


setup(cmdclass={"build_py": BuildWithStartupFile})
