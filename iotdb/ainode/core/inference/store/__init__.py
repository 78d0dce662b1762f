"""Model files: folders, downloads, the pools' copies and remembered loads."""
