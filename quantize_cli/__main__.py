"""`python -m quantize_cli` is the same as `qz`."""

from quantize_cli.cli import main

if __name__ == "__main__":
    main()
