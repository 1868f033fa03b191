import os


def my_duties():
    return int(os.environ["LOCAL_RANK"]), int(os.environ["RANK"]) == 0
