from ttt.cli.main import main

main()
