"""Finds nearly all that is wrong with a grammar, and needs no vocabulary. As a program, it checks its input."""

import subprocess
import sys
import threading

import llguidance

from preheat_model.errors import GrammarError

LIMITS = llguidance.LLParserLimits(verbose_errors=False)

_SAFE_DEPTH = 1000
_TRIAL_STACK_BYTES = 4 << 20  # This is half of a thread's usual stack, so that a grammar that passes is safe anywhere.
_TRIAL_SECONDS = 20


def check_grammar(grammar: str) -> None:
    """llguidance recurses along a chain of rules, and a few thousand of them overflow its stack.

    That would kill the server, so a grammar that might be so deep is tried in a process of its own.
    """
    greatest_depth = sum(map(grammar.count, ("\n", "(", "[", "$ref"))) + len(grammar) // 100
    if greatest_depth <= _SAFE_DEPTH:
        problem = _problem(grammar)
    else:
        problem = _problem_in_trial(grammar)
    if problem:
        raise GrammarError(problem)


def _problem(grammar: str) -> str:
    return llguidance.LLMatcher.validate_grammar(grammar, limits=LIMITS)


def _problem_in_trial(grammar: str) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it takes more than {_TRIAL_SECONDS} seconds to compile"
    if trial.returncode < 0:
        return "its rules are nested too deeply"
    trial.check_returncode()
    return trial.stdout.decode()


def _check_input() -> None:
    sys.stdout.buffer.write(_problem(sys.stdin.buffer.read().decode()).encode())


if __name__ == "__main__":
    threading.stack_size(_TRIAL_STACK_BYTES)
    threading.Thread(target=_check_input).start()
