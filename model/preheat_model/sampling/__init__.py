"""From logits to tokens: grammars, penalties, filters and the draw, written once in torch for every device."""
