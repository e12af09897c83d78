# make convert [DATASET=flowers] [SOURCE=path] [OUTPUT=dir] [SIZE=192] [RUNNER=flink] [OVERWRITE=1] [ARGS="..."]
# Every target also takes PYTHON=path, the Python 3.14 interpreter from which .venv is created.
PYTHON =
DATASET =
BIN = .venv/bin
CATALOG = flowers cifar10 cifar100 mnist fashion_mnist sample

# Variables are text. Make would otherwise run a $(...) in one as it reads it, or as it passes it to a command.
# ARGS is split and unquoted by the shell, like any command line.
$(foreach name,PYTHON DATASET SOURCE OUTPUT SIZE RUNNER OVERWRITE ARGS,$(eval override $(name) := $$(value $(name))))

shell_quote = '$(subst ','\'',$(1))'
match_word = $(if $(word 2,$(2)),,$(filter $(1),$(2)))
format_option = $(if $(2),$(1)=$(call shell_quote,$(2)))
catalog_name = $(if $(DATASET)$(SOURCE),$(call match_word,$(CATALOG),$(DATASET)),sample)
catalog_arguments = $(catalog_name) $(call format_option,--from,$(SOURCE))
# A path that looks like a catalog name or an option gets the prefix ./
path_arguments = $(if $(filter $(CATALOG) -%,$(firstword $(SOURCE))),./)$(call shell_quote,$(SOURCE)) \
	$(call format_option,--name,$(DATASET))
source_arguments = $(if $(catalog_name),$(catalog_arguments),$(if $(SOURCE),$(path_arguments),$(error \
	$(DATASET) is not in the catalog ($(CATALOG)). For your own data add SOURCE=PATH)))
overwrite_flag = $(if $(call match_word,1 yes Yes YES true True TRUE,$(OVERWRITE)),--overwrite)
all_paths = $(SOURCE) $(OUTPUT) $(ARGS) $(value TFSHARD_DATA_DIR)
convert_extras = heic $(if $(findstring s3://,$(all_paths)),s3) $(if $(findstring gs://,$(all_paths)),gcs) \
	$(if $(findstring ataflow,$(RUNNER)),dataflow)
test_extras = test heic s3 gcs dataflow
install = PYTHON=$(call shell_quote,$(PYTHON)) sh scripts/install.sh

.PHONY: convert test test-cluster bench train
.NOTPARALLEL:

convert:
	@$(install) $(convert_extras)
	@$(BIN)/tfshard convert $(source_arguments) $(call format_option,--output,$(OUTPUT)) \
		$(call format_option,--size,$(SIZE)) $(call format_option,--runner,$(RUNNER)) $(overwrite_flag) $(ARGS)

test:
	@$(install) $(test_extras)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-cluster:
	@$(install) $(test_extras)
	$(BIN)/pytest -m cluster $(ARGS)

bench:
	@$(install) $(test_extras)
	$(BIN)/python -m tests.benchmarks $(ARGS)

train:
	@$(install) heic
	$(BIN)/python examples/train.py $(ARGS)
