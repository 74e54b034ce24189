"""`python -m runner`."""

import gc
import sys

from runner.process.start import fix_hash_seed

if __name__ == "__main__":
    fix_hash_seed()
    from runner.cli import main

    status = main(sys.argv[1:])
    gc.freeze()  # Spares the interpreter several walks over all of torch on its way out.
    sys.exit(status)
