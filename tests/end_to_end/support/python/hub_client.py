"""Print where huggingface_hub has each file of test/model, and then what its scan of the cache finds."""

import sys

from huggingface_hub import hf_hub_download, scan_cache_dir

for name in sys.argv[1:]:
    print(hf_hub_download("test/model", name))
cache = scan_cache_dir()
assert not cache.warnings, cache.warnings
(repository,) = cache.repos
print(repository.size_on_disk, *repository.refs)
