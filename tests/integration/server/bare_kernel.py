"""A kernel that cannot import nbcheckpoint, as in an environment where it is not installed."""

import sys

from ipykernel.kernelapp import launch_new_instance


class _ImportBlocker:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "nbcheckpoint":
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


if __name__ == "__main__":
    sys.meta_path.insert(0, _ImportBlocker())
    launch_new_instance()
