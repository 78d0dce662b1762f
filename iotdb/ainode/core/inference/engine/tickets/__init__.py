"""A call's way in and out: checked, priced, settled series by series, and replied to."""
