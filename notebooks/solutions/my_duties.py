import os


def my_duties():
    gpu = int(os.environ["LOCAL_RANK"])
    should_save = int(os.environ["RANK"]) == 0
    return gpu, should_save
