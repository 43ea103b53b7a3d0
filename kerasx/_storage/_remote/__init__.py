"""Runs that are saved in buckets. `docs/cloud-reference.md` describes them."""
