import os
import sys

if __name__ == "__main__":
    # The working folder may hold the user's own click.py or psutil.py.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]

    from torchflops.cli.main import main

    main()
