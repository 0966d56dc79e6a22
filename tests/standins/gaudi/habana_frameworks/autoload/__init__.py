import os as _os

is_loaded = False


def is_autoload_enabled():
    by_default = "0" if _os.environ.get("PT_HPU_LAZY_MODE", "1") == "1" else "1"
    return _os.environ.get("PT_HPU_AUTOLOAD", by_default) == "1"


def __autoload():
    if is_autoload_enabled() and not is_loaded:
        import habana_frameworks.torch  # noqa: F401
