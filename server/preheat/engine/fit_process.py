"""The other side of `fit`: it reads a worker's config, and prints why that cannot be loaded, if it cannot."""

import pickle
import sys

from preheat.engine.fit import REFUSED
from preheat.engine.loading import backend_for, require_room_for_weights
from preheat_model.errors import LoadError

if __name__ == "__main__":
    config = pickle.load(sys.stdin.buffer)
    try:
        require_room_for_weights(config, backend_for(config))
    except LoadError as error:
        print(error)
        sys.exit(REFUSED)
