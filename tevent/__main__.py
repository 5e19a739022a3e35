from tevent.cli import main

main(prog_name="tevent")
