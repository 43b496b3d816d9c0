from maskspec.cli import main

main()
