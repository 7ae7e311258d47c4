"""accelerate launch [--config_file launch/zero2.yaml] launch/pretrain.py RECIPE [key=value ...]"""

import sys

from swinvit.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
