"""Guesses at a stream's next tokens, which a step checks beside the one that it must compute anyway.

Each place is sampled just as it would be without a draft, and the draft counts as far as it agrees. So a draft
changes the speed, and never the output.
"""
