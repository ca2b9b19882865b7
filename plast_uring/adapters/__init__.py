"""The interfaces of other projects, built on ours."""
