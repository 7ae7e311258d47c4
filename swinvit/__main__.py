from swinvit.cli import main

main()
