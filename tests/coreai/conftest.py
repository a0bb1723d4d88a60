import importlib.util

# Only test_extra.py can do without coreai-core.
collect_ignore_glob = [] if importlib.util.find_spec("coreai") else ["test_[!e]*.py"]
