"""From logits to tokens: penalties, filters and the draw, written once in torch for every device."""
