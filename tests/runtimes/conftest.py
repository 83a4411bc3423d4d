from tests.latency.conftest import cache_folder  # noqa: F401
