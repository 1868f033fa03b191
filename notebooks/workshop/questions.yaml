# What questionnaire.ipynb asks. Each question has one answer that is marked right.

- question: You launch a script on 2 nodes with 4 processes each. What are the world size, and the local rank of rank 5?
  answers:
    - text: 2 and 1
      why: The world size counts processes, not nodes.
    - text: 8 and 5
      why: The local rank starts again from 0 on each node.
    - text: 8 and 1
      right: true
      why: Eight processes in all. Rank 5 is the second process on the second node.

- question: What does DDP do for you?
  answers:
    - text: It gives all ranks the same start, and averages their gradients
      right: true
      why: "Splitting the data stays your job: lesson 03."
    - text: It averages the weights after each epoch
      why: It averages gradients, at every step, so the weights never differ.
    - text: It splits each batch among the GPUs
      why: DDP never touches the data. That is the sampler's job.

- question: Two ranks hold 1 and 2. What do they hold after a default all_reduce?
  answers:
    - text: 1.5 and 1.5
      why: The default is a sum. DDP divides separately.
    - text: 3 and 3
      right: true
      why: "It sums, and every rank gets the result: lesson 02."
    - text: 3 and 2
      why: That would be reduce. All-reduce gives everyone the result.

- question: You move from 1 GPU to 4, and change no flag. What changes for the optimizer?
  answers:
    - text: Nothing
      why: Each rank takes a full batch, so the global batch grows.
    - text: The batch is 4 times larger, and an epoch has a quarter of the steps
      right: true
      why: "The batch size is per rank: lesson 04."
    - text: The gradients are 4 times larger
      why: They are averaged, not summed.

- question: You forget sampler.set_epoch. What happens?
  answers:
    - text: Every epoch has the same order, and nothing warns you
      right: true
      why: "The shuffle depends only on the seed and the epoch: lesson 04."
    - text: The job hangs
      why: The ranks still take equal numbers of steps.
    - text: All ranks get the same samples
      why: The split still works. It is the epochs that are alike.

- question: Only rank 0 calls all_reduce. What do you see?
  answers:
    - text: Rank 0 gets its own value back
      why: It waits for the others' values.
    - text: A hang, or an error about a lost peer
      right: true
      why: "A collective waits for every rank: lessons 02 and 12."
    - text: PyTorch refuses the call, because the others did not make it
      why: Nobody knows that the others will never come.

- question: With DDP on several nodes, which process should save the checkpoint?
  answers:
    - text: All of them, to be safe
      why: The replicas are equal, and writers would collide.
    - text: The one with local rank 0
      why: Every node has one of those, and they would all write the same file.
    - text: The one with rank 0
      right: true
      why: "One writer in the whole job: lesson 05."

- question: You resume from saved weights and the epoch number. Is the run the same as an unbroken one?
  answers:
    - text: "No: the optimizer, scheduler, random state and place in the epoch are lost"
      right: true
      why: "And the loss curve will hardly show it: lesson 06."
    - text: Yes, the weights are all that matters
      why: Momentum alone changes the very next step.
    - text: Yes, if the seed is the same
      why: The seed restarts the random numbers. It does not continue them.

- question: Two ranks stream three equal shards, dealt out whole. What goes wrong?
  answers:
    - text: The third shard is read twice
      why: It is read once, by one rank. That is the trouble.
    - text: One rank takes more steps, and waits for an all-reduce that never comes
      right: true
      why: "Every rank must take the same number of steps: lesson 07."
    - text: "Nothing: one rank finishes early"
      why: The other cannot step without it.

- question: Rank 0's all-reduces are long and rank 1's are short. Which rank is the slow one?
  answers:
    - text: Rank 0
      why: Its time goes in waiting for the other.
    - text: "Neither: the network is slow"
      why: A slow network would lengthen both.
    - text: Rank 1
      right: true
      why: "Rank 0 arrives first, and waits inside the all-reduce: lesson 11."

- question: A model runs out of memory on one GPU, with a batch of one. Will DDP on eight help?
  answers:
    - text: "No: every rank holds the whole model"
      right: true
      why: "You need to shard it: lesson 13."
    - text: "Yes: each GPU holds an eighth"
      why: That is FSDP. DDP copies the model.
    - text: Yes, with no_sync
      why: That saves messages, not memory.

- question: Each rank gives its own validation loss to ReduceLROnPlateau. What can happen?
  answers:
    - text: "Nothing: DDP keeps the ranks equal"
      why: It averages gradients. It never looks at learning rates, or at weights.
    - text: The ranks get different rates, and their weights part with no error
      right: true
      why: "Reduce a number before you act on it: lesson 14."
    - text: The job hangs
      why: All ranks still make the same calls, which is why nobody notices.

- question: Two ranks have 100 and 900 tokens, and each calls backward on its mean loss. Is that one process's gradient?
  answers:
    - text: Yes, because DDP averages
      why: It averages over ranks, and not over tokens.
    - text: No, it is twice too large
      why: The size is about right. It is the direction that differs.
    - text: "No: each of the 100 has nine times the say of the others"
      right: true
      why: "Divide the sum by all ranks' tokens, and multiply by the world size: lesson 15."

- question: A script uses Accelerate, Lightning or the Hugging Face Trainer, with a batch size of 32, on 8 GPUs. What is the global batch?
  answers:
    - text: "256"
      right: true
      why: "Underneath, each is DDP with a loader on every rank: lesson 16."
    - text: "32"
      why: That is so under nn.DataParallel, but by default in none of these.
    - text: It differs among the three
      why: They differ on the scheduler and on padding, but agree on this.
