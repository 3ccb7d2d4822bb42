"""onnxruntime's functions that concern the whole process."""

from tachylite._native import ONNXRUNTIME_VERSION, VERSION, get_available_providers


def get_version_string() -> str:
    """The release of onnxruntime whose API this is."""
    return ONNXRUNTIME_VERSION


def get_build_info() -> str:
    return f"Tachylite {VERSION}, with the API of onnxruntime {ONNXRUNTIME_VERSION}"


def print_debug_info() -> None:
    print(f"{get_build_info()}\nproviders: {', '.join(get_available_providers())}")


def has_collective_ops() -> bool:
    return False


def without_effect(*arguments: object, **keywords: object) -> None:
    """Accepts what only tunes onnxruntime, or concerns a part that Tachylite does not have."""


create_and_register_allocator = create_and_register_allocator_v2 = without_effect
disable_telemetry_events = enable_telemetry_events = without_effect
preload_dlls = set_default_logger_verbosity = set_global_thread_pool_sizes = without_effect
