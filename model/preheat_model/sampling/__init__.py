"""From logits to tokens: grammars, penalties, filters and the draw, written once for every device."""
