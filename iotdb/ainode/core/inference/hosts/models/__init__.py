"""What the model store is made of: folders, downloads, the pools' copies and remembered loads."""
