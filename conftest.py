"""This repository's own test defaults. Users of the plugin need no conftest."""

from hypothesis import settings

pytest_plugins = ["pytester"]

settings.register_profile("repeatable", settings.get_profile("default"), derandomize=True, deadline=None)
settings.load_profile("repeatable")
