"""The other side of `fit`: it reads a worker's config, and prints why that cannot be loaded, if it cannot."""

import pickle
import sys

from preheat.engine.fit import REFUSED
from preheat.engine.loading import place_models, require_room_for_weights
from preheat_model.errors import LoadError

if __name__ == "__main__":
    try:
        require_room_for_weights(place_models(pickle.load(sys.stdin.buffer)))
    except LoadError as error:
        print(error)
        sys.exit(REFUSED)
