from evolink_flows.cli import main

main()
