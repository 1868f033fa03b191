# conda env create -f environment.yml && conda activate ddp-tutorial && pip install --no-deps -e .
name: ddp-tutorial
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10
  - pytorch>=2.11
  - torchvision
  - webdataset>=1.0.2
  - braceexpand
  - cloudpickle>=3.0
  - filelock
  - jupyter
  - matplotlib-base>=3.7
  - myst-nb>=1.4
  - nbclient>=0.10
  - nbconvert>=7.16
  - pip
  - psutil
  - pyyaml
  - requests>=2.32
  - sphinx-book-theme>=1.1.4
  - sphinx-copybutton
  - tensorboard
  - tqdm
  - urllib3>=2.2
  - pip:
      - sphinx-revealjs~=3.2.1
