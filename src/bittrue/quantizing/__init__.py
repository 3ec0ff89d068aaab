"""`quantize`, which lies above export, since it may have to make the file fit a device."""
