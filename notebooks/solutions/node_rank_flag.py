node_rank_flag = "--node-rank=$(JOB_COMPLETION_INDEX)"
