"""The errors that users see. Each message names the thing, the cause and the way out."""

from importlib.util import find_spec

EXTRAS = {"train": ("torch",), "gpu": ("torch", "triton"), "tensorrt": ("tensorrt",)}


class GrpEdgeError(Exception):
    """Base of every error that this package raises on purpose."""

    exit_status = 1


class InputError(GrpEdgeError):
    """A picture, label, model or other input cannot be used."""


class UsageError(GrpEdgeError, ValueError):
    """An argument is wrong, or asks for something that must not be done."""

    exit_status = 2


class UnavailableError(UsageError):
    """This machine lacks the package, driver or device that was asked for."""


def install_line(extra: str) -> str:
    """The command that adds an extra, run in a checkout of the project."""
    return f'pip install ".[{extra}]"'


def require(extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless `modules` (by default the extra's main ones) are installed."""
    missing = [name for name in modules or EXTRAS[extra] if find_spec(name) is None]
    if missing:
        raise UnavailableError(
            f"{purpose} needs {' and '.join(missing)}: in the grpedge checkout, run {install_line(extra)}"
        )
