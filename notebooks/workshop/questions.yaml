# The questions for questionnaire.ipynb. Each has exactly one answer that is marked as right.
# `lessons` has the numbers of the lessons that teach the answer.

- question: You launch a script on 2 nodes with 4 processes each. What are the world size, and the local rank of rank 5?
  lessons: ["05"]
  answers:
    - text: 2 and 1
      why: The world size counts processes, not nodes.
    - text: 8 and 5
      why: The local rank starts again from 0 on each node.
    - text: 8 and 1
      right: true
      why: There are eight processes in total. Rank 5 is the second process on the second node.

- question: What does DDP do for you?
  lessons: ["03"]
  answers:
    - text: It gives all ranks the same initial weights, and averages their gradients
      right: true
      why: "Splitting the data is still your job."
    - text: It averages the weights after each epoch
      why: It averages the gradients at every step, so the weights never differ.
    - text: It splits each batch among the GPUs
      why: DDP never touches the data. That is the sampler's job.

- question: Two ranks hold 1 and 2. What do they hold after a default all_reduce?
  lessons: ["02"]
  answers:
    - text: 1.5 and 1.5
      why: The default is a sum. DDP divides separately.
    - text: 3 and 3
      right: true
      why: "It computes the sum, and every rank gets the result."
    - text: 3 and 2
      why: That is what reduce does. All-reduce gives the result to every rank.

- question: You move from 1 GPU to 4, without changing any flag. What changes for the optimizer?
  lessons: ["04"]
  answers:
    - text: Nothing
      why: Each rank takes a full batch, so the global batch grows.
    - text: The global batch is 4 times larger, and an epoch has a quarter of the steps
      right: true
      why: "The batch size is per rank."
    - text: The gradients are 4 times larger
      why: They are averaged, not summed.

- question: You forget sampler.set_epoch. What happens?
  lessons: ["04"]
  answers:
    - text: Every epoch has the same order, and nothing warns you
      right: true
      why: "The shuffle depends only on the seed and the epoch."
    - text: The job hangs
      why: The ranks still take equal numbers of steps.
    - text: All ranks get the same samples
      why: The data is still split, but it is split in the same way in every epoch.

- question: Only rank 0 calls all_reduce. What do you see?
  lessons: ["02", "12"]
  answers:
    - text: Rank 0 gets its own value back
      why: It waits for the others' values.
    - text: A hang, or an error about a lost peer
      right: true
      why: "A collective waits for every rank."
    - text: PyTorch rejects the call, because the others did not make it
      why: Rank 0 cannot know that the others will never make the call.

- question: With DDP on several nodes, which process should save the checkpoint?
  lessons: ["05"]
  answers:
    - text: All of them, to be safe
      why: The replicas are identical, and several writers could corrupt the file.
    - text: The one with local rank 0
      why: Every node has one of those, and they would all write the same file.
    - text: The one with rank 0
      right: true
      why: "The whole job needs only one writer."

- question: You resume from saved weights and the epoch number. Is the run the same as an uninterrupted one?
  lessons: ["06"]
  answers:
    - text: "No: the optimizer, scheduler and RNG states and the position in the epoch are lost"
      right: true
      why: "The loss curve will hardly show the difference."
    - text: Yes, the weights are all that matters
      why: Momentum alone changes the very next step.
    - text: Yes, if the seed is the same
      why: A seed restarts the RNG from the beginning, instead of continuing where it stopped.

- question: Two ranks stream three shards of equal size, and each shard goes to one rank. What goes wrong?
  lessons: ["07"]
  answers:
    - text: The third shard is read twice
      why: It is read once, so one rank has twice as much data as the other.
    - text: One rank takes more steps, and waits for an all-reduce that never comes
      right: true
      why: "Every rank must take the same number of steps."
    - text: "Nothing: one rank finishes early"
      why: The other rank cannot finish its next all-reduce alone.

- question: In a profile, rank 0's all-reduces are long and rank 1's are short. Which rank is the slow one?
  lessons: ["11"]
  answers:
    - text: Rank 0
      why: Rank 0 spends that time waiting for rank 1.
    - text: "Neither: the network is slow"
      why: A slow network would make the all-reduces long on both ranks.
    - text: Rank 1
      right: true
      why: "Rank 0 arrives first, and waits inside the all-reduce for the straggler."

- question: A model runs out of memory on one GPU, with a batch of one. Will DDP on eight help?
  lessons: ["13"]
  answers:
    - text: "No: every rank holds the whole model"
      right: true
      why: "You need to shard the model."
    - text: "Yes: each GPU holds an eighth"
      why: That is what FSDP does. DDP replicates the model.
    - text: Yes, with no_sync
      why: That saves communication, not memory.

- question: Each rank gives its own validation loss to ReduceLROnPlateau. What can happen?
  lessons: ["14"]
  answers:
    - text: "Nothing: DDP keeps the replicas in sync"
      why: DDP only averages gradients. It never compares learning rates or weights.
    - text: The ranks get different learning rates, and the replicas diverge with no error
      right: true
      why: "All-reduce a value before you act on it."
    - text: The job hangs
      why: All ranks still call the same collectives, which is why the bug goes unnoticed.

- question: Two ranks have 100 and 900 tokens, and each calls backward on its mean loss. Is the gradient the same as in one process?
  lessons: ["17"]
  answers:
    - text: Yes, because DDP averages
      why: It averages over ranks, and not over tokens.
    - text: No, it is twice as large
      why: Its norm is about right, but its direction differs.
    - text: "No: each of the 100 tokens counts nine times as much as each of the 900"
      right: true
      why: "Divide the summed loss by the global token count, and multiply by the world size."

- question: A script uses Accelerate, Lightning or the Hugging Face Trainer, with a batch size of 32, on 8 GPUs. What is the global batch size?
  lessons: ["16"]
  answers:
    - text: "256"
      right: true
      why: "Underneath, each uses DDP with a loader on every rank."
    - text: "32"
      why: That is true of nn.DataParallel, but it is not the default in any of these.
    - text: It differs among the three
      why: They differ on the scheduler and on padding, but agree on this.
