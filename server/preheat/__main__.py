from preheat.cli.main import app

app(prog_name="preheat")
