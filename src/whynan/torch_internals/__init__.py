"""Every private torch API that whynan uses. Tested on torch 2.9.1, 2.13 and 2.14."""
