from jaxgae.cli import app

app(prog_name="jaxgae")
