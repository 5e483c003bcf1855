"""How each family of models writes its reasoning and its tool calls. One file holds one convention."""
