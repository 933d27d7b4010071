# The benchmarks behind docs/performance.md. The Makefile includes this file.
.PHONY: bench bench-serve bench-quality bench-hard bench-decoders bench-peers bench-scale

bench: setup
	$(BIN)/python benchmarks/command.py
	$(BIN)/python benchmarks/load.py
	$(BIN)/python benchmarks/embed.py
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/trainer_loop.py
	$(BIN)/python benchmarks/threads.py
	$(BIN)/python benchmarks/tf_data.py
	$(BIN)/python benchmarks/score.py

bench-serve: setup
	$(BIN)/python benchmarks/serve.py

bench-quality: setup
	$(BIN)/pip install --quiet -r benchmarks/requirements-quality.txt
	$(BIN)/python benchmarks/quality.py
	$(BIN)/python benchmarks/retrieval_quality.py

bench-hard: setup
	$(BIN)/python benchmarks/load_hard.py
	$(BIN)/python benchmarks/embed.py 'first-epoch inserts' 'uniform ids' '1,000 features' 'batch 256'

bench-decoders: setup
	cmake --build $(BUILD) --target decoder_benchmark
	$(BIN)/python benchmarks/decoders.py $(BUILD)/benchmarks/decoder_benchmark

build/peers/ready: benchmarks/requirements-peers.txt
	$(BIN)/python -m venv build/peers
	build/peers/bin/pip install --quiet -r $<
	build/peers/bin/pip install --quiet --no-deps torchrec==1.9.2 merlin-core==23.8.0 merlin-dataloader==23.8.0
	touch $@

bench-peers: setup build/peers/ready
	$(BIN)/python benchmarks/whole_job.py build/peers/bin/python
	$(BIN)/python benchmarks/peers.py build/peers/bin/python

bench-scale: setup
	$(BIN)/python benchmarks/load_memory.py
	$(BIN)/python benchmarks/table_scale.py
	$(BIN)/python benchmarks/table_tasks.py
	$(BIN)/python benchmarks/run_memory.py
	$(BIN)/python benchmarks/prepare.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/export_deltas.py sizes
	$(BIN)/python benchmarks/export_deltas.py chain
