"""What a lesson uses from a cell: ranks, commands, plots and exercises."""
