"""Commands that take hosts in and out of service: `drain`, `undrain` and `ejection`."""
