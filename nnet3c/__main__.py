from nnet3c.cli import main

main()
