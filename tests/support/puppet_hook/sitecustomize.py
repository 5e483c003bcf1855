"""Makes a worker's logits favour a script. All that follows the logits, grammars included, is the real thing."""

import json
import os
import sys
from pathlib import Path

if "preheat.engine.worker" in sys.orig_argv:
    from preheat_model.sampling.sampler import Sampler

    real_sample, prompts_seen = Sampler.sample, {}

    def sample(sampler, logits, draws, *others):
        play = json.loads(Path(os.environ["PUPPET_FILE"]).read_text())
        for row, draw in enumerate(draws):
            if draw.prompt_length and play["scripts"]:
                seen = prompts_seen.setdefault(play["number"], {})
                turn = seen.setdefault(draw.history[: draw.prompt_length].tobytes(), len(seen))
                script = play["scripts"][min(turn, len(play["scripts"]) - 1)]
                logits[row, script[min(draw.position - draw.prompt_length, len(script) - 1)]] += 50
        return real_sample(sampler, logits, draws, *others)

    Sampler.sample = sample
