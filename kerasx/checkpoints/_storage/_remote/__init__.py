"""Runs in object stores. `docs/cloud.md` describes them."""
