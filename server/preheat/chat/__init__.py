"""The one path of a request, whatever its dialect: render, submit, parse the output, settle the bill."""
