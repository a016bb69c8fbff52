"""Optional dependencies."""

from importlib.util import find_spec

from ttt.errors import ConfigError


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse, with the command that installs it, what needs a package that is missing."""
    if find_spec(module) is None:
        package = module.replace("_", "-")
        raise ConfigError(
            f'{purpose} needs {package}. Run `pip install {package}`, or `pip install ".[{extra}]"` '
            "in this project's folder."
        )
