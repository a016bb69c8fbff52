"""Optional dependencies."""

from importlib.util import find_spec

from ttt.errors import ConfigError

# `pip install ".[flash]"` alone fails: flash-attn's build imports torch, which an isolated build does not have.
FLASH_ADVICE = (
    "To install flash-attn, first install torch, then run `pip install ninja packaging wheel` and "
    "`pip install flash-attn --no-build-isolation`."
)


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse, with the command that installs it, what needs a package that is missing."""
    if find_spec(module) is None:
        package = module.replace("_", "-")
        raise ConfigError(
            f'{purpose} needs {package}. Run `pip install {package}`, or `pip install ".[{extra}]"` '
            "in this project's folder."
        )
