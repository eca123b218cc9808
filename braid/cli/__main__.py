from braid.cli import app

app(prog_name="braid")
