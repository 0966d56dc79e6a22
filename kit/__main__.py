from kit.host.cli import main

main()
