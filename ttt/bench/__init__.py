"""The measurements of `ttt bench`."""
