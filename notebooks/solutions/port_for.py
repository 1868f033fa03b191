def port_for(job_id):
    return 20000 + job_id % 10000
